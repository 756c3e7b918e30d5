"""GDN and KDA: training, serving and summaries."""
