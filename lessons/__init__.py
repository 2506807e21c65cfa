"""The course. Edit `sources/`, then run `make notebooks`."""
