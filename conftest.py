pytest_plugins = ["tests.nvme", "tests.sampling"]
