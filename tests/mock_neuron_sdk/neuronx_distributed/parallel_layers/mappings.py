import mock_device


def reduce_from_tensor_model_parallel_region(input_, process_group=None):
    assert mock_device.world_size, "the tensor model parallel group is not initialized"
    return mock_device.all_reduce(input_)


def gather_from_tensor_model_parallel_region_with_dim(input_, gather_dim, process_group=None):
    assert mock_device.world_size, "the tensor model parallel group is not initialized"
    return mock_device.all_gather(input_, gather_dim)
