"""The code that Spark, Ray and Dask share, to run ranks as tasks in their workers."""
