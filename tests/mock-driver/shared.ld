/* The only zero-initialized variables in kernels.o are the kernels' __shared__ ones. One section
   holds them all, so that grid.cpp can poison them before each block. */
SECTIONS {
  .shared_memory : {
    HIDDEN(shared_memory_start = .);
    *kernels.o(.bss .bss.*)
    HIDDEN(shared_memory_end = .);
  }
}
INSERT BEFORE .bss;
