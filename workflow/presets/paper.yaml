# The paper's protocol. The defaults in fedduet/config/ are the paper's values, and each table
# brings its own methods, datasets, partitions and tasks.
device: cuda
