"""Every call to the operating system that differs between systems.

linux/ and windows/ define the same names, and this file takes them from one of the two. No other code asks which
system it runs on. The modules beside this file build on these names, and are the same everywhere.
"""

import sys

from strata.kernels.system.base import PAGE_BYTES, Cpu, Processors, whole_pages

if sys.platform == "win32":
    from strata.kernels.system.windows.cpus import allowed_cpus, at_full_speed, cpu_name, processors, thread_pinned_to
    from strata.kernels.system.windows.files import (
        folder_locked,
        make_private_folder,
        remove_file,
        replace_file,
        try_lock,
        user_cache_folder,
    )
    from strata.kernels.system.windows.memory import (
        AnonymousMemory,
        MappableFile,
        expect_random_faults,
        forget_pages,
        map_pages_now,
    )
    from strata.kernels.system.windows.process import (
        DETACHED_PROCESS_OPTIONS,
        become_helper,
        cpu_time_not_counted,
        end_after_cpu_time,
        ended_at_a_limit,
        limit_memory_growth,
        process_ram_bytes,
    )
    from strata.kernels.system.windows.ram import available_commit_bytes, available_ram_bytes
    from strata.kernels.system.windows.rocm import rocm_layout
    from strata.kernels.system.windows.signal_counter import SignalCounter
    from strata.kernels.system.windows.terminal import is_broken_pipe, prepare_terminal, stop_signals
else:
    from strata.kernels.system.linux.cpus import allowed_cpus, at_full_speed, cpu_name, processors, thread_pinned_to
    from strata.kernels.system.linux.files import (
        folder_locked,
        make_private_folder,
        remove_file,
        replace_file,
        try_lock,
        user_cache_folder,
    )
    from strata.kernels.system.linux.memory import (
        AnonymousMemory,
        MappableFile,
        expect_random_faults,
        forget_pages,
        map_pages_now,
    )
    from strata.kernels.system.linux.process import (
        DETACHED_PROCESS_OPTIONS,
        become_helper,
        cpu_time_not_counted,
        end_after_cpu_time,
        ended_at_a_limit,
        limit_memory_growth,
        process_ram_bytes,
    )
    from strata.kernels.system.linux.ram import available_commit_bytes, available_ram_bytes
    from strata.kernels.system.linux.rocm import rocm_layout
    from strata.kernels.system.linux.signal_counter import SignalCounter
    from strata.kernels.system.linux.terminal import is_broken_pipe, prepare_terminal, stop_signals

__all__ = [
    "DETACHED_PROCESS_OPTIONS",
    "PAGE_BYTES",
    "AnonymousMemory",
    "Cpu",
    "MappableFile",
    "Processors",
    "SignalCounter",
    "allowed_cpus",
    "at_full_speed",
    "available_commit_bytes",
    "available_ram_bytes",
    "become_helper",
    "cpu_name",
    "cpu_time_not_counted",
    "end_after_cpu_time",
    "ended_at_a_limit",
    "expect_random_faults",
    "folder_locked",
    "forget_pages",
    "is_broken_pipe",
    "limit_memory_growth",
    "make_private_folder",
    "map_pages_now",
    "prepare_terminal",
    "process_ram_bytes",
    "processors",
    "remove_file",
    "replace_file",
    "rocm_layout",
    "stop_signals",
    "thread_pinned_to",
    "try_lock",
    "user_cache_folder",
    "whole_pages",
]
