"""All that exists for speed or for ranks. Only this package may use the private names of torch."""
