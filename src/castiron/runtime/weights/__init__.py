"""Brings a file's weights to their device, and keeps watch over them."""
