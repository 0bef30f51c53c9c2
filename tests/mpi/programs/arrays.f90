! Every non-blocking collective that takes arrays, on two ranks: 27,000 calls in all. Open MPI 5's bindings write into
! the request of such a call, and leave it arrays to free. The heap must stay sound and flat.
module ranks
  use, intrinsic :: iso_c_binding, only: c_size_t
  implicit none
  integer, parameter :: rounds = 1500
  integer, asynchronous :: ones(2) = [1, 1], steps(2) = [0, 1], bytes(2) = [0, 4]
  integer, asynchronous :: own(2), got(2, 9)
  integer :: rank
  type, bind(c) :: heap_facts
    integer(c_size_t) :: others(7), used, more(2)
  end type
  interface
    type(heap_facts) function mallinfo2() bind(c)
      import :: heap_facts
    end function
  end interface
contains
  subroutine fill(round)
    integer, intent(in) :: round
    own = [round + rank, round + rank + 10]
    got = -1
  end subroutine

  subroutine check(round)
    integer, intent(in) :: round
    integer :: expected(2, 9), peer
    peer = round + 1 - rank
    expected(:, 1) = merge([round, round + 1], [-1, -1], rank == 0)
    expected(:, 2) = [round + 10 * rank, -1]
    expected(:, 3) = [round, round + 1]
    expected(:, 4) = [round, round + 1] + 10 * rank
    expected(:, 5) = expected(:, 4)
    expected(:, 6) = [2 * round + 1 + 20 * rank, -1]
    expected(:, 7:9) = spread([peer, -1], 2, 3)
    if (any(got /= expected)) error stop 'FAILED: wrong data'
  end subroutine
end module

subroutine with_header(round, pair)
  use ranks
  implicit none
  include 'mpif.h'
  integer, intent(in) :: round, pair
  integer, parameter :: world = MPI_COMM_WORLD, word = MPI_INTEGER
  integer :: requests(9), words(2), error
  integer(MPI_ADDRESS_KIND) :: wide(1)
  words = word
  wide = 0
  call fill(round)
  call MPI_Igatherv(own, 1, word, got(1, 1), ones, steps, word, 0, world, requests(1), error)
  call MPI_Iscatterv(own, ones, steps, word, got(1, 2), 1, word, 0, world, requests(2), error)
  call MPI_Iallgatherv(own, 1, word, got(1, 3), ones, steps, word, world, requests(3), error)
  call MPI_Ialltoallv(own, ones, steps, word, got(1, 4), ones, steps, word, world, requests(4), error)
  call MPI_Ialltoallw(own, ones, bytes, words, got(1, 5), ones, bytes, words, world, requests(5), error)
  call MPI_Ireduce_scatter(own, got(1, 6), ones, word, MPI_SUM, world, requests(6), error)
  call MPI_Ineighbor_allgatherv(own, 1, word, got(1, 7), ones, steps, word, pair, requests(7), error)
  call MPI_Ineighbor_alltoallv(own, ones, steps, word, got(1, 8), ones, steps, word, pair, requests(8), error)
  call MPI_Ineighbor_alltoallw(own, ones, wide, words, got(1, 9), ones, wide, words, pair, requests(9), error)
  call MPI_Waitall(9, requests, MPI_STATUSES_IGNORE, error)
  call check(round)
end subroutine

program arrays
  use ranks
  use mpi_f08
  implicit none
  type(MPI_Comm) :: world, pair
  type(MPI_Datatype) :: word, words(2)
  type(MPI_Request) :: requests(9)
  type(heap_facts) :: before, after
  integer(MPI_ADDRESS_KIND) :: wide(1) = 0
  integer :: round, i
  call MPI_Init()
  world = MPI_COMM_WORLD
  word = MPI_INTEGER
  words = word
  call MPI_Comm_rank(world, rank)
  call MPI_Dist_graph_create_adjacent(world, 1, [1 - rank], [1], 1, [1 - rank], [1], MPI_INFO_NULL, .false., pair)
  do round = 1, rounds
    if (round == rounds / 3) before = mallinfo2()
    call with_header(round, pair%MPI_VAL)
    call fill(round)
    call MPI_Igatherv(own, 1, word, got(:, 1), ones, steps, word, 0, world, requests(1))
    call MPI_Iscatterv(own, ones, steps, word, got(:, 2), 1, word, 0, world, requests(2))
    call MPI_Iallgatherv(own, 1, word, got(:, 3), ones, steps, word, world, requests(3))
    call MPI_Ialltoallv(own, ones, steps, word, got(:, 4), ones, steps, word, world, requests(4))
    call MPI_Ialltoallw(own, ones, bytes, words, got(:, 5), ones, bytes, words, world, requests(5))
    call MPI_Ireduce_scatter(own, got(:, 6), ones, word, MPI_SUM, world, requests(6))
    call MPI_Ineighbor_allgatherv(own, 1, word, got(:, 7), ones, steps, word, pair, requests(7))
    call MPI_Ineighbor_alltoallv(own, ones, steps, word, got(:, 8), ones, steps, word, pair, requests(8))
    call MPI_Ineighbor_alltoallw(own, ones, wide, words, got(:, 9), ones, wide, words, pair, requests(9))
    do i = 9, 1, -1
      call MPI_Wait(requests(i), MPI_STATUS_IGNORE)
    end do
    call check(round)
  end do
  after = mallinfo2()
  if (after%used > before%used + 100000) error stop 'FAILED: the heap grew'
  call MPI_Comm_free(pair)
  call MPI_Finalize()
end program
