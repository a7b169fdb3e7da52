"""From a rule and a storage to an Optax transformation."""
