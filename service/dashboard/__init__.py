"""The dashboard: static pages that call the documented API, and the account of one problem that they show."""
