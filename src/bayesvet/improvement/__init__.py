"""The search for a better regression: candidate repairs, the rule that accepts one, and the effects under each."""
