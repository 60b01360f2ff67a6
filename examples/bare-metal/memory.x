/* Part of what Arm's MPS2 board has, so that the link fails if the image outgrows a large microcontroller. */
MEMORY
{
  FLASH : ORIGIN = 0x00000000, LENGTH = 512K
  RAM : ORIGIN = 0x20000000, LENGTH = 2M
}
