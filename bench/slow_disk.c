// Preloaded, this makes every large write take as long as on a disk of 100 MB/s with no cache before it.

#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

enum { BYTES_PER_MICROSECOND = 100, SMALLEST_SLOWED = 65536 };

static ssize_t slowed(ssize_t written) {
  if (written >= SMALLEST_SLOWED) usleep(written / BYTES_PER_MICROSECOND);
  return written;
}

ssize_t write(int file, const void *bytes, size_t count) {
  return slowed(syscall(SYS_write, file, bytes, count));
}

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
  return slowed(syscall(SYS_pwrite64, file, bytes, count, offset));
}
