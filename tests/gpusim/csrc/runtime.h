#pragma once

/* Returns `status`, and keeps it for cudaGetLastError if it is a failure. */
int noted(int status);
