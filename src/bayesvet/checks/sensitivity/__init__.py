"""Prior and likelihood sensitivity: power-scaling, alternative models and tempering."""
