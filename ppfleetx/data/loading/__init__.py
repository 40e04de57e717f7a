"""From any dataset or loader to each rank's micro-batches."""
