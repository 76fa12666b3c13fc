# A boot sector that acts out a program, and so is a guest that starts in a fraction of a second.
#
# The program follows the code, in the same sector. Each byte of it is sent to the serial port, except for
# those that are steps. guests.py has their names.

        .code16
        .set SERIAL, 0x3f8
        .set ACPI_STATUS, 0x600
        .set ACPI_ENABLE, 0x602
        .set ACPI_CONTROL, 0x604
        .set POWER_BUTTON, 0x100
        .set SLEEP_OFF, 0x2000
        .set PANIC, 0x505
        .set SCRATCH, 0x8000
        .set FIRST_DISK, 0x80

        xor %ax, %ax
        mov %ax, %ds
        mov %ax, %es
        cld
        sti
        mov $ACPI_ENABLE, %dx
        mov $POWER_BUTTON, %ax
        out %ax, %dx
again:  mov $program, %si
next:   lodsb
        cmp $STEPS, %al
        jae say
        movzbw %al, %bx
        add %bx, %bx
        jmp *steps(%bx)

say:    mov $SERIAL, %dx
        out %al, %dx
        jmp next

idle:   hlt
        jmp idle

tick:   hlt                             # The timer wakes it 18 times a second.
        jmp again

button: hlt
        mov $ACPI_STATUS, %dx
        in %dx, %ax
        test $POWER_BUTTON, %ax
        jz button
        jmp next

off:    mov $ACPI_CONTROL, %dx
        mov $SLEEP_OFF, %ax
        out %ax, %dx
        jmp idle

panic:  mov $PANIC, %dx
        mov $1, %al
        out %al, %dx
        jmp idle

mark:   mov $0x02, %ah                  # Read the second sector, and panic if it is marked.
        call sector
        cmpb $0, SCRATCH
        jne panic
        incb SCRATCH
        mov $0x03, %ah                  # Write it.
        call sector
        jmp next

sector: mov $1, %al
        mov $2, %cx
        mov $FIRST_DISK, %dx
        mov $SCRATCH, %bx
        int $0x13
        jc idle
        ret

steps:  .word idle, tick, button, off, panic, mark
        .set STEPS, (. - steps) / 2
program:
