"""Shows what a job is doing: who waits for whom, and where its time goes."""
