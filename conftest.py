pytest_plugins = ["tests.nvme"]
