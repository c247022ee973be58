"""How many steps a run will take, and how long. `forecast.py` chooses among the sources and gives the ETA."""
