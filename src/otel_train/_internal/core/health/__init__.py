"""Whether a run's numbers are sound: the detectors, and the anomalies that they report."""
