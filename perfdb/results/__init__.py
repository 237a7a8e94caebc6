"""What finds measured: storing it and reading it back."""
