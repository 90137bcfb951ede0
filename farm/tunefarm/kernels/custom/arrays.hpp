/* An array that converts to whatever pointer or reference the kernel takes, except one to another kind of number. */
namespace tunefarm_arrays {
template <class Type> struct number { static const int kind = 0; };
template <class Type> struct number<const Type> : number<Type> {};
template <class Type, unsigned long Length> struct number<Type[Length]> : number<Type> {};
template <class Type, unsigned long Length> struct number<const Type[Length]> : number<Type> {};
template <> struct number<float> { static const int kind = 1; };
template <> struct number<double> { static const int kind = 2; };
template <> struct number<int> { static const int kind = 3; };
template <> struct number<unsigned> : number<int> {};
template <> struct number<short> : number<int> {};
template <> struct number<unsigned short> : number<int> {};
template <> struct number<long> : number<int> {};
template <> struct number<unsigned long> : number<int> {};
template <> struct number<long long> : number<int> {};
template <> struct number<unsigned long long> : number<int> {};
template <class Type> struct number<Type *> : number<int> {};

template <class Type> struct aggregate { static const bool holds = __is_class(Type); };
template <class Type, unsigned long Length> struct aggregate<Type[Length]> { static const bool holds = true; };
template <bool> struct only_if {};
template <> struct only_if<true> { typedef int holds; };

/* Element is void for integers and halves, which have too many spellings to check. */
template <class Element> struct any_array {
    Element *address;
    template <class Type> static constexpr bool fills() {
        return !number<Element>::kind || !number<Type>::kind || number<Type>::kind == number<Element>::kind;
    }
    template <class Type, typename only_if<fills<Type>()>::holds = 0> operator Type *() const { return (Type *)address; }
    template <class Type, typename only_if<fills<Type>() && aggregate<Type>::holds>::holds = 0> operator Type &() const {
        return *(Type *)address;
    }
};

template <class Type> inline Type tunefarm_plain(Type given) { return given; }
inline float *tunefarm_plain(any_array<float> given) { return given.address; }
inline double *tunefarm_plain(any_array<double> given) { return given.address; }
template <class Element> using tunefarm_array = any_array<Element>;
}
