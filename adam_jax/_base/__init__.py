"""What every layer speaks of: rules, their slots and hyperparameters, and sparse gradients."""
