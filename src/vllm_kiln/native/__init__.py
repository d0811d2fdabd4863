"""Surveying an official wheel, and assembling its PTX for one GPU."""
