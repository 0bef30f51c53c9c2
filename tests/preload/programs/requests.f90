! Non-blocking collectives beside the host's own requests, through both of Fortran's modules, on two ranks.
subroutine with_integer_handles(rank)
    use mpi
    implicit none
    integer, intent(in) :: rank
    integer :: requests(3), statuses(MPI_STATUS_SIZE, 3), error
    integer, volatile :: own, total, theirs
    own = rank + 1
    call MPI_Irecv(theirs, 1, MPI_INTEGER, 1 - rank, 0, MPI_COMM_WORLD, requests(1), error)
    call MPI_Iallreduce(own, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, requests(2), error)
    call MPI_Isend(own, 1, MPI_INTEGER, 1 - rank, 0, MPI_COMM_WORLD, requests(3), error)
    call MPI_Waitall(3, requests, statuses, error)
    if (total /= 3 .or. theirs /= 2 - rank .or. any(requests /= MPI_REQUEST_NULL)) error stop 'MPI_Waitall'
end subroutine

! Rank 0 does not wait for the broadcast, which is too long to be sent at once, until rank 1 has all of it.
subroutine with_typed_handles(rank)
    use mpi_f08
    implicit none
    integer, intent(in) :: rank
    integer, parameter :: length = 4000000
    integer, allocatable, asynchronous :: values(:)
    type(MPI_Request) :: request
    integer :: token
    logical :: done
    allocate (values(length), source=7*(1 - rank))
    call MPI_Ibcast(values, length, MPI_INTEGER, 0, MPI_COMM_WORLD, request)
    if (rank == 0) call MPI_Recv(token, 1, MPI_INTEGER, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
    done = .false.
    do while (.not. done)
        call MPI_Test(request, done, MPI_STATUS_IGNORE)
    end do
    if (rank == 1) call MPI_Send(rank, 1, MPI_INTEGER, 0, 0, MPI_COMM_WORLD)
    if (any(values /= 7)) error stop 'MPI_Ibcast'
    call MPI_Ibarrier(MPI_COMM_WORLD, request)
    call MPI_Wait(request, MPI_STATUS_IGNORE)
end subroutine

program requests
    use mpi
    implicit none
    integer :: rank, error
    call MPI_Init(error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    call with_integer_handles(rank)
    call with_typed_handles(rank)
    call MPI_Finalize(error)
end program
