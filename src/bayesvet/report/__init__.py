"""`bv.vet` and its `Report`, which presents an assessment as text, HTML or JSON."""
