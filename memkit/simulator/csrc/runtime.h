#pragma once

#pragma GCC visibility push(hidden)

/* Returns `status`, and keeps it for cudaGetLastError if it is a failure. */
int noted(int status);

#pragma GCC visibility pop
