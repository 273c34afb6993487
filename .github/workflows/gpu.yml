name: gpu

# Never on pull requests, whose code would run on the project's own machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu

jobs:
  two-gpus:
    # Without such a runner the job would wait for a day, so a repository variable turns it on.
    if: vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make .venv/installed-dev async-io
      - name: Require two GPUs, so that NCCL is what gets tested
        run: .venv/bin/python -c "import torch; assert torch.cuda.device_count() >= 2"
      - run: make gpu
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-report
          path: runs/gpu
