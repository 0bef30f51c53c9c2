! The same collectives through mpif.h, `use mpi` and `use mpi_f08`: 12 calls in all.
module checks
  implicit none
contains
  subroutine check(condition, what)
    logical, intent(in) :: condition
    character(*), intent(in) :: what
    if (.not. condition) error stop 'FAILED ' // what
  end subroutine

  ! Writes the digits of the lower ranks before those of the higher. Each element is a number and a power of ten.
  subroutine join(left, right, count, datatype)
    integer :: count, datatype, left(2, count), right(2, count)
    right(1, :) = left(1, :) * right(2, :) + right(1, :)
    right(2, :) = left(2, :) * right(2, :)
  end subroutine

  subroutine join_f08(left, right, count, datatype)
    use, intrinsic :: iso_c_binding, only: c_ptr, c_f_pointer
    use mpi_f08, only: MPI_Datatype, MPI_2INTEGER, operator(==)
    type(c_ptr), value :: left, right
    integer :: count
    type(MPI_Datatype) :: datatype
    integer, pointer :: lefts(:, :), rights(:, :)
    call check(datatype == MPI_2INTEGER, 'the handle that an operation gets')
    call c_f_pointer(left, lefts, [2, count])
    call c_f_pointer(right, rights, [2, count])
    call join(lefts, rights, count, 0)
  end subroutine
end module

subroutine with_header(rank)
  use checks
  implicit none
  include 'mpif.h'
  integer :: rank, error
  double precision :: pair(2)
  pair = [dble(rank), dble(rank)]
  call MPI_Allreduce(MPI_IN_PLACE, pair, 1, MPI_2DOUBLE_PRECISION, MPI_MAXLOC, MPI_COMM_WORLD, error)
  call check(error == MPI_SUCCESS .and. all(pair == 1), 'maxloc through mpif.h')
  call MPI_Barrier(MPI_COMM_WORLD, error)
end subroutine

subroutine with_module(rank)
  use checks
  use mpi
  implicit none
  integer :: rank, error, op, absolute, digits(2), words(3)
  integer, volatile :: word
  integer(MPI_ADDRESS_KIND) :: address(1)
  integer, parameter :: quad = selected_real_kind(30)
  real(quad) :: fine
  logical :: flags(2)
  flags = [.true., rank == 0]
  call MPI_Allreduce(MPI_IN_PLACE, flags, 2, MPI_LOGICAL, MPI_LAND, MPI_COMM_WORLD, error)
  call check(flags(1) .and. .not. flags(2), 'land')
  fine = merge(1.0_quad, 2.0_quad**(-100), rank == 0)
  call MPI_Allreduce(MPI_IN_PLACE, fine, 1, MPI_REAL16, MPI_SUM, MPI_COMM_WORLD, error)
  call check(fine - 1 == 2.0_quad**(-100), 'a sum in quadruple precision')
  call MPI_Op_create(join, .false., op, error)
  digits = [rank + 1, 10]
  call MPI_Allreduce(MPI_IN_PLACE, digits, 1, MPI_2INTEGER, op, MPI_COMM_WORLD, error)
  call check(digits(1) == 12, 'an operation in Fortran')
  call MPI_Op_free(op, error)
  word = rank + 5
  call MPI_Get_address(word, address(1), error)
  call MPI_Type_create_hindexed(1, [1], address, MPI_INTEGER, absolute, error)
  call MPI_Type_commit(absolute, error)
  call MPI_Bcast(MPI_BOTTOM, 1, absolute, 1, MPI_COMM_WORLD, error)
  call check(word == 6, 'MPI_BOTTOM')
  call MPI_Type_free(absolute, error)
  words = rank + 1
  call MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_INTEGER, words, [2, 1], [1, 0], MPI_INTEGER, MPI_COMM_WORLD, error)
  call check(all(words == [2, 1, 1]), 'allgatherv')
end subroutine

program bindings
  use checks
  use mpi_f08
  implicit none
  integer :: rank, words(6), digits(2)
  complex(kind(1d0)) :: number
  type(MPI_Op) :: op
  type(MPI_Comm) :: comm
  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call with_header(rank)
  call with_module(rank)
  call MPI_Comm_dup(MPI_COMM_WORLD, comm)
  words = rank
  call MPI_Bcast(words(1:6:2), 3, MPI_INTEGER, 1, comm)
  call check(all(words(1:6:2) == 1) .and. all(words(2:6:2) == rank), 'an array section')
  number = (0, 1)
  call MPI_Allreduce(MPI_IN_PLACE, number, 1, MPI_DOUBLE_COMPLEX, MPI_PROD, comm)
  call check(number == (-1, 0), 'a complex product')
  call MPI_Op_create(join_f08, .false., op)
  digits = [rank + 1, 10]
  call MPI_Scan(MPI_IN_PLACE, digits, 1, MPI_2INTEGER, op, comm)
  call check(digits(1) == merge(1, 12, rank == 0), 'an operation in Fortran 2008')
  call MPI_Op_free(op)
  call MPI_Alltoall([rank, rank + 2], 1, MPI_INTEGER, words, 1, MPI_INTEGER, comm)
  call check(all(words(1:2) == [2 * rank, 2 * rank + 1]), 'alltoall')
  call MPI_Barrier(comm)
  call MPI_Comm_free(comm)
  call MPI_Finalize()
end program
