"""The hooks into each framework. None is imported before the script imports that framework."""
