/* The stack is at the bottom of RAM, so that overflowing it is a fault. */
MEMORY {
    FLASH : ORIGIN = DEFINED(flash_start) ? flash_start : 0, LENGTH = flash_bytes
    RAM : ORIGIN = DEFINED(ram_start) ? ram_start : 0x20000000, LENGTH = ram_bytes
}
ENTRY(reset)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) *(.ARM.extab*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .stack (NOLOAD) : { . = ALIGN(. + stack_bytes, 8); stack_top = .; } > RAM
    .data : { data_start = .; *(.data*) data_end = .; } > RAM AT> FLASH
    .bss : { *(.bss*) *(COMMON) . = ALIGN(8); bss_end = .; end = .; } > RAM
    data_in_flash = LOADADDR(.data);
    ram_end = ORIGIN(RAM) + LENGTH(RAM);
}
