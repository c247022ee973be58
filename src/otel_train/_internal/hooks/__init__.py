"""What the adapters and the explicit API are built from."""
