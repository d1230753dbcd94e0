// Stands in for a system library that Wine 8 lacks. Rust's standard library takes its random numbers from it.
#include <windows.h>

BOOLEAN NTAPI SystemFunction036(void* buffer, ULONG bytes);  // RtlGenRandom

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* buffer, SIZE_T bytes) { return SystemFunction036(buffer, bytes); }
