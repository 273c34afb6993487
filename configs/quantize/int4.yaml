# Each group's range is searched. With --data, the error is weighted by the layer's inputs.
format: int4
group_size: 64
observer: mse
