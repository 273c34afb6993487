# The embeddings and the output head too.
format: int8
group_size: 64
include: "*"
