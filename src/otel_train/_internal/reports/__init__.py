"""What `report`, `list` and `compare` show, before it becomes text, HTML or JSON. No training imports it."""
