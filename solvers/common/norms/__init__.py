"""What batchnorm and group norm share."""
