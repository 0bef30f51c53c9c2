/* An MPI that lmngr has no build for, and with OTHER_MAIN a program that uses it. */
#include <stdio.h>

int MPI_Alltoallv(long a, long b, long c, long d, long e, long f, long g, long h, long i);

#ifdef OTHER_MAIN
int main(void)
{
    printf("%d\n", MPI_Alltoallv(1, 2, 3, 4, 5, 6, 7, 8, 9L << 40));
    return 0;
}
#else
int PMPI_Comm_size(void)
{
    return 0;
}

int MPI_Alltoallv(long a, long b, long c, long d, long e, long f, long g, long h, long i)
{
    const long digits[] = {a, b, c, d, e, f, g, h, i >> 40};
    long number = 0;
    for (int place = 0; place < 9; place++)
        number = number * 10 + digits[place];
    return (int)number;
}
#endif
