"""Published evaluations: `methods` correct, `protocols` and `aapm` measure, `report` tabulates and draws."""
