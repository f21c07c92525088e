"""The loop: supervises the sampler, holds the clients, joins the ledger, keeps peaks and records."""
