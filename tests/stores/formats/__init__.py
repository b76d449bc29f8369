"""Data that each stored format really wrote. Users have data like it, so none is ever made again."""
