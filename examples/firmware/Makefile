# Firmware for Arm's MPS2 board with a Cortex-M4, which classifies a digit. `make run` runs it under qemu.
MODEL ?= ../digits_int8/model.tflite
TARGET ?= cortex-m4
CORE ?= -mthumb -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16

CC := arm-none-eabi-gcc
CXX := arm-none-eabi-g++
CFLAGS := $(CORE) -O2 -Wall -Wextra
CXXFLAGS := $(CORE) -ffunction-sections
LDFLAGS := -nostartfiles -T board.ld -Wl,--gc-sections

# It lists the network's objects, and has the rules that compile them. Make generates it first, if it must.
NETWORK := build/digits/src/$(TARGET)/sources.mk
ifneq ($(MAKECMDGOALS),clean)
-include $(NETWORK)
endif

build/firmware.elf: main.c board.c board.h board.ld $(NETWORK) $(digits_OBJECTS)
	$(CC) $(CFLAGS) $(digits_INCLUDES) $(LDFLAGS) main.c board.c $(digits_OBJECTS) -lm -o $@

$(NETWORK): $(MODEL)
	crosskern generate $< -o build/digits --name digits -t $(TARGET)
	@touch $@

.PHONY: run clean
run: build/firmware.elf
	@qemu-system-arm -M mps2-an386 -nodefaults -display none -serial stdio -no-reboot -kernel $< 2>build/qemu.log

clean:
	rm -rf build
