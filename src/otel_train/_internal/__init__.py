"""Everything that is private. Any name in here may change in any release."""
