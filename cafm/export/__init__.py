"""A model in the form that another project loads. One that it would compute wrongly is refused."""
