#!/bin/bash
# guest.sh DIR [QEMU OPTION]...
# guest.sh --find-kernel
#
# Boots a Linux kernel that has rxe and runs DIR/job in it with bash, in DIR, which is /job there. The guest sees
# this machine's /usr and /etc read-only, so it runs the same programs. The job's output appears on ours, and its
# exit status is ours. Needs no root.
#
# GUEST_KERNEL   a vmlinuz; default: an installed one that has rxe, or else Debian's newest, fetched once
# GUEST_CPUS     default 2
#
# The job finds how it is being run in $GUEST.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
cache=${XDG_CACHE_HOME:-$HOME/.cache}/urxe/kernel
# Without no_timer_check, the kernel's boot-time timer test fails on a busy host.
boot_options='console=ttyS0 quiet panic=-1 no_timer_check'

die() {
    echo "urxe: $*" >&2
    exit 1
}

need() {
    command -v "$1" >/dev/null || die "the guest needs $1: apt install $2"
}

# ROOT/boot/vmlinuz-VERSION has its modules in ROOT/lib/modules/VERSION.
modules_of() {
    local kernel=$1
    shift
    modprobe --config /dev/null --dirname "${kernel%/*}/.." --set-version "${kernel##*/vmlinuz-}" \
        --show-depends --all "$@" 2>/dev/null
}

installed_kernel() {
    local kernel
    while read -r kernel; do
        [[ -r $kernel ]] && modules_of "$kernel" rdma_rxe 9p >/dev/null && echo "$kernel" && return
    done < <(printf '%s\n' {/boot,"$cache"/boot}/vmlinuz-* | sort -rV)
    return 1
}

fetch_kernel() {
    local package tree=$scratch/kernel
    package=$(apt-cache pkgnames linux-image- | grep -E '^linux-image-[0-9][0-9.+a-z]*(-[0-9]+)?-amd64$' |
        sort -V | tail -n 1) || die "no kernel with rxe is installed or known to apt: run apt update, or name one with --kernel"
    echo "Fetching $package into $cache" >&2
    (cd "$scratch" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package")
    dpkg-deb --extract "$scratch"/*.deb "$tree"
    [[ -d $tree/lib ]] || ln -s usr/lib "$tree/lib"
    depmod --basedir "$tree" "${package#linux-image-}"
    # Publish the cache with an atomic rename, so that no run finds it half written.
    mkdir -p "${cache%/*}"
    mv -T "$tree" "$cache.$$"
    mv -T "$cache.$$" "$cache" 2>/dev/null || rm -r "$cache.$$"
}

make_initramfs() {
    local root=$scratch/root count=0 module
    mkdir -p "$root"/{modules,dev,etc,job,proc,run,sys,tmp,usr}
    ln -s usr/bin usr/sbin usr/lib usr/lib64 "$root"
    cp "$(command -v busybox)" "$root/busybox"
    # The CRC modules are built in, or gone, in some kernels.
    while read -r module; do
        cp "$module" "$root/modules/$((100 + count++))-${module##*/}"
    done < <(modules_of "$kernel" virtio_pci virtio_net 9pnet_virtio 9p dummy crc32_generic crc32-pclmul rdma_rxe rdma_ucm |
        awk '$1 == "insmod" && !listed[$2]++ { print $2 }')
    find "$root/modules" \( -name '*.xz' -exec unxz {} \; \) -o \( -name '*.zst' -exec unzstd -q --rm {} \; \)
    cat >"$root/init" <<EOF
#!/busybox sh
for module in /modules/*; do /busybox insmod \$module; done
/busybox mount -t devtmpfs none /dev
/busybox mount -t proc none /proc
/busybox mount -t sysfs none /sys
/busybox mkdir /dev/shm
/busybox ln -s /proc/self/fd /dev/fd
for share in usr etc; do /busybox mount -t 9p -o ro,cache=loose,msize=262144 \$share /\$share; done
/busybox mount -t 9p -o msize=262144 job /job
/busybox ip link set lo up
export PATH=/usr/local/bin:/usr/bin:/usr/sbin HOME=/tmp GUEST='$description'
cd /job
/usr/bin/bash job >/dev/ttyS1 2>&1 </dev/null
echo \$? >status
/busybox reboot -f
EOF
    chmod +x "$root/init"
    (cd "$root" && find . | busybox cpio -o -H newc 2>/dev/null) >"$scratch/initramfs"
}

# Some nested KVMs can be opened but cannot run Linux, so this boots the kernel until it panics for
# lack of a root filesystem. KVM is not tried on a CPU without VMX or SVM.
kvm_works() {
    grep -qwE 'vmx|svm' /proc/cpuinfo &&
        timeout --foreground 5 qemu-system-x86_64 -accel kvm -cpu host -m 512M -nodefaults -display none -no-reboot \
            -kernel "$kernel" -append "$boot_options" -serial "file:$scratch/probe" &>/dev/null &&
        grep -q 'Unable to mount root' "$scratch/probe"
}

[[ $(uname -m) == x86_64 ]] || die "the guest runs this machine's programs, and only x86-64 is supported"
need qemu-system-x86_64 qemu-system-x86
need busybox busybox-static
need modprobe kmod
need rdma iproute2
! ldd "$(command -v busybox)" &>/dev/null || die "the guest needs a static busybox: apt install busybox-static"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

kernel=${GUEST_KERNEL:-$(installed_kernel || { fetch_kernel && installed_kernel; })}
[[ -r $kernel ]] || die "cannot read the kernel $kernel"
kernel=$(realpath "$kernel")
modules_of "$kernel" rdma_rxe 9p >/dev/null ||
    die "$kernel has no rdma_rxe and 9p modules: ROOT/boot/vmlinuz-VERSION needs them in ROOT/lib/modules/VERSION"
[[ $1 != --find-kernel ]] || { echo "$kernel" && exit; }
job=$(realpath "$1")
shift

if kvm_works; then
    machine=(-accel kvm -cpu host)
    description="QEMU guest on KVM, with the CPU model of the host"
else
    # Emulated carry-less multiplication is slower than tables, and would be most of what is measured.
    machine=(-accel tcg -cpu Nehalem)
    # Page-table isolation would dominate too, since each system call would flush the emulator's
    # TLB. tsc=reliable stops the kernel from taking a host stall for a bad TSC and switching to a
    # slow emulated clock.
    boot_options+=' mitigations=off tsc=reliable'
    description="QEMU guest, emulated, CPU model Nehalem (both devices compute the CRC with tables), mitigations off"
fi

make_initramfs
rm -f "$job/status"
setpriv --pdeathsig KILL qemu-system-x86_64 "${machine[@]}" -smp "${GUEST_CPUS:-2}" -m 3G -nodefaults -display none -no-reboot \
    -kernel "$kernel" -initrd "$scratch/initramfs" -append "$boot_options" \
    -serial "file:$job/console" -serial stdio \
    -virtfs local,path=/usr,mount_tag=usr,security_model=none,readonly=on,multidevs=remap \
    -virtfs local,path=/etc,mount_tag=etc,security_model=none,readonly=on,multidevs=remap \
    -virtfs "local,path=${job//,/,,},mount_tag=job,security_model=none" "$@" </dev/null
[[ -s $job/status ]] || die "the guest stopped early: $(tail -n 5 "$job/console")"
exit "$(<"$job/status")"
