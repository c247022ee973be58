"""What the facts amount to: steps, epochs, evaluations and rollouts. The inferences about the loop are here."""
