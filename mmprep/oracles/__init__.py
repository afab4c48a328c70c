"""Each family's own pipeline is here, for `verify --reference`. Only that command imports these modules."""
