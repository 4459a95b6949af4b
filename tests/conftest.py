pytest_plugins = ["harness.fixtures", "harness.qemu", "harness.tunnel"]
