"""Bridges what Wine lacks and Windows has. .ci/wine puts this file where Wine's Python imports it at its start."""

import _winapi
import importlib.abc
import importlib.machinery
import sys

# platform.machine() aborts inside Wine's WMI. Without this module, it asks the environment.
sys.modules["_wmi"] = None

# Wine 8 aborts in CopyFile2. Without it, shutil copies the bytes itself.
del _winapi.CopyFile2


class _TrioPatcher(importlib.abc.MetaPathFinder):
    """Has trio ask for a socket's base handle where it would ask for SIO_BSP_HANDLE_SELECT, which Wine refuses.

    It waits for trio to be imported, so that the processes that do without trio still do so.
    """

    def find_spec(self, name, path, target=None):
        if name != "trio._core._io_windows":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            base_socket = module._get_underlying_socket
            module._get_underlying_socket = lambda socket, which=None: base_socket(socket)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _TrioPatcher())
