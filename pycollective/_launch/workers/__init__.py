"""What Spark, Ray and Dask share, whose workers run the ranks as tasks."""
