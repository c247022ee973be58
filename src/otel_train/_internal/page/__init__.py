"""A report or a comparison as one HTML page. It shows what `reports` has worked out."""
