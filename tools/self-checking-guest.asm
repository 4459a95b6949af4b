; The guest of qemu-migrate, which defines HOT.
;
; A 32-bit multiboot image. The word at address A holds A + 1 + 4 * generation, which is
; never zero and differs from page to page. The first HOT pages are rewritten once per
; generation, the rest stay at generation 0. The generation lives in a register, so a
; stale page is caught as well as a damaged one.
; Serial protocol: the guest sends R when RAM is filled. On any byte received it checks
; all pages and sends K. On any mismatch, at any time, it sends F and stops.

bits 32
org 0x100000
BASE    equ 0x200000
COM1    equ 0x3f8
STRIDE  equ 1000003 % (HOT + !HOT)      ; a prime: visits every hot page, scattered
header: dd 0x1badb002, 0x10002, -(0x1badb002 + 0x10002), header, header, 0, 0, start
start:  mov esp, BASE
        mov eax, [ebx + 8]              ; KiB of RAM above 1 MiB
        add eax, 1024
        shl eax, 10
        and eax, ~4095
        mov [top], eax
        lgdt [gdtr]
        lidt [idtr]
        jmp 8:fill
fill:   mov al, 0xfe                    ; only the 18 Hz timer may interrupt
        out 0x21, al
        xor ebp, ebp                    ; 4 * generation
        mov edi, BASE
.page:  call write
        cmp edi, [top]
        jb .page
        mov al, 'R'
report: mov dx, COM1
        out dx, al
main:
%if HOT
        xor esi, esi
.page:  imul edi, esi, 4096
        add edi, BASE
        call check
        sub edi, 4096
        add ebp, 4
        call write
        sub ebp, 4
        lea eax, [esi + STRIDE]
        xor edx, edx
        mov ecx, HOT
        div ecx
        mov esi, edx
        test esi, esi
        jnz .page
        add ebp, 4
%else
        sti
        hlt
%endif
        mov dx, COM1 + 5
        in al, dx
        test al, 1
        jz main
        mov dx, COM1
        in al, dx
        push ebp
        mov edi, BASE
verify: cmp edi, BASE + HOT * 4096
        jb .hot
        xor ebp, ebp
.hot:   call check
        cmp edi, [top]
        jb verify
        pop ebp
        mov al, 'K'
        jmp report
write:  lea eax, [edi + ebp + 1]        ; write the page at edi, and advance edi
%rep 32
        mov [edi], eax
        add edi, 4
        add eax, 4
%endrep
        test edi, 4095
        jnz write
        ret
check:  lea eax, [edi + ebp + 1]        ; check the page at edi, and advance edi
        xor ecx, ecx
%rep 32
        mov edx, [edi]
        xor edx, eax
        or ecx, edx
        add edi, 4
        add eax, 4
%endrep
        test ecx, ecx
        jnz fail
        test edi, 4095
        jnz check
        ret
fail:   mov al, 'F'
        mov dx, COM1
        out dx, al
        cli
        hlt
tick:   mov al, 0x20
        out 0x20, al
        iret
align 4096                              ; keep data off the code page
top:    dd 0
gdt:    dq 0, 0x00cf9b000000ffff
gdtr:   dw 15
        dd gdt
idt:    times 16 dw tick - $$, 8, 0x8e00, 0x10
idtr:   dw 127
        dd idt
