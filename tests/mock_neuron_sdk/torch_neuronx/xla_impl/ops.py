import mock_device


class TopK:
    @staticmethod
    def apply(tensor, k, dim=None):
        return mock_device.best(tensor, k, dim)
