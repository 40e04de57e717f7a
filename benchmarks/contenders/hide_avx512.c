// Preloaded, this makes CPUID trap, and answers it without AVX-512. It is for libraries that have no switch for that.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int number, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  if (info->si_code != SI_KERNEL || *(unsigned short*)registers[REG_RIP] != 0xa20f) {  // a real fault
    signal(number, SIG_DFL);
    return;
  }
  unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(0);
  // Leaf 7 has the flags of AVX-512, AMX and VNNI.
  if (leaf == 7 && subleaf == 0) b &= ~0xdc230000u, c &= ~0x5842u, d &= ~0x3c0010cu;
  if (leaf == 7 && subleaf == 1) a &= ~0x30u;
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
  if (allow_cpuid(0)) {
    fputs("This machine cannot trap CPUID, so JAX cannot be held to AVX2. Leave it out of --others.\n", stderr);
    _exit(1);
  }
}
